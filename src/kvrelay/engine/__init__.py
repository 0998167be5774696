"""The loop that joins the scheduler, the executor and the connector."""
