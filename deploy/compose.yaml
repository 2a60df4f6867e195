# A trainer's node and two peers. In the repository's root:
#
#     CHECKPOINTS=$PWD/checkpoints docker compose -f deploy/compose.yaml up -d --build
#
# docs/guide/operations.md says how to publish.

x-node: &node
  image: pulsenet
  pull_policy: never
  init: true
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  healthcheck:
    test: [CMD, pulsenet, status]
    interval: 30s
    start_period: 2m

x-peer: &peer
  <<: *node
  depends_on:
    invite: {condition: service_completed_successfully}

services:
  trainer:
    <<: *node
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [serve, --role, trainer, --name, trainer, --advertise, "trainer:7857"]
    volumes:
      - trainer:/var/lib/pulsenet
      - trainer-weights:/weights
      - ${CHECKPOINTS:-../checkpoints}:/checkpoints:ro

  # Writes the peers' ticket, once. They never see the trainer's folder, which holds its key.
  invite:
    <<: *node
    restart: on-failure
    healthcheck: {disable: true}
    depends_on: [trainer]
    entrypoint: [sh, -c]
    command:
      - test -s /ticket/fleet || pulsenet invite --name fleet >/ticket/fleet
    volumes:
      - trainer:/var/lib/pulsenet
      - ticket:/ticket

  peer-1:
    <<: *peer
    command: [join, --role, inference, --name, peer-1, --ticket-file, /ticket/fleet]
    volumes:
      - peer-1:/var/lib/pulsenet
      - peer-1-weights:/weights
      - ticket:/ticket:ro

  peer-2:
    <<: *peer
    command: [join, --role, inference, --name, peer-2, --ticket-file, /ticket/fleet]
    volumes:
      - peer-2:/var/lib/pulsenet
      - peer-2-weights:/weights
      - ticket:/ticket:ro

volumes:
  ticket:
  trainer:
  trainer-weights:
  peer-1:
  peer-1-weights:
  peer-2:
  peer-2-weights:
