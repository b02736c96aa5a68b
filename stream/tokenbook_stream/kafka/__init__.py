"""The worker's side of Kafka."""
