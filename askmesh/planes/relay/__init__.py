"""The control plane: a Nostr client for all of a mesh's relays."""
