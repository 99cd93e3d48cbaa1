"""What `config.toml` can say, one module for each part of the program."""
