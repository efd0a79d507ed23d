"""Run tasks as Ray Tune trials. Import `runner` only after connecting, because Ray reads its environment on import."""
