"""What an event and a window are, and how they are read from files and from Kafka."""
