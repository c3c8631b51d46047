# A single-node Kafka on 127.0.0.1:9092, for those who would rather not install Java for `make kafka`.
services:
  kafka:
    image: apache/kafka:4.1.2
    ports:
      - "127.0.0.1:9092:9092"
