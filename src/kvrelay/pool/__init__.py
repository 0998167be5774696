"""The shared pool, as a library that any engine can drive. docs/pool-library.md is the guide.

`connection.connect` joins a pool. `scheduler.PoolScheduler` decides what to load, and `worker.PoolWorker` moves pages.
"""
