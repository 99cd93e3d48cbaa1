"""A relay and a blob server on one port, for testnets and small meshes."""
