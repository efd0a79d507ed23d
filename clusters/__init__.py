"""Start or connect to Ray, run tasks as trials, and submit jobs. Independent of attacks and of torch."""
