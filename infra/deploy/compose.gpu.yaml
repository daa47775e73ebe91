# Gives the executor the first GPU. Its replicas would all get that one, so add a service for each other GPU.
services:
  executor:
    environment:
      TOKENBUS_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]
