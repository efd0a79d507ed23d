"""Start a local Ray instance or connect to a cluster. Ray is imported only after its environment is set."""
