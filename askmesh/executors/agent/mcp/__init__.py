"""The operator's MCP servers, as tools."""
