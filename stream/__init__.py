"""The engine, its messages, replay, hot swap and the Kafka worker."""
