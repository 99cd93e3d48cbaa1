"""What runs a job. Executors know nothing of the market."""
