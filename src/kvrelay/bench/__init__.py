"""What `kvrelay bench`, `demo`, `plan` and `mooncake-pool-report` run."""
