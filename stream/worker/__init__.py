"""The Faust worker: the engine on Kafka, with durable windows."""
