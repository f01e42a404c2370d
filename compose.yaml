# The demo as a real deployment: a coordinator and six sites, over gRPC with TLS and a key per site.
#   docker compose up --build     leaves the report in runs/compose/report.html
#   STRATEGY=fmcl-mfedmc docker compose up --build     runs/compose-fmcl-mfedmc/report.html
#   docker compose down --volumes removes the credentials and the sites' stores
name: fedsift

x-fedsift: &fedsift
  image: fedsift-light
  pull_policy: never
  init: true
  cap_drop: [ALL]
  restart: on-failure
  depends_on:
    prepare: {condition: service_completed_successfully}

x-build: &build
  context: .
  dockerfile: docker/Dockerfile
  args: {BASE: "${BASE:-python:3.11-slim}"}

x-site: &site
  <<: *fedsift
  command: [join, /site, --data, /site/data.npz, --store, /state]
  healthcheck:  # connected to port 9092
    test: [CMD, grep, -q, ":2384 01 ", /proc/net/tcp, /proc/net/tcp6]
    interval: 10s
    start_period: 60s

services:
  full:  # no part of the demo: `docker compose build full` makes the image that has torch
    image: fedsift
    profiles: [full]
    build: {<<: *build, target: full}

  prepare:  # runs once and offline; as root, only to hand the volumes to the image's user
    image: fedsift-light
    pull_policy: never
    build: {<<: *build, target: light}
    user: root
    network_mode: none
    entrypoint: [python3, /opt/fedsift/docker/prepare_demo.py]
    volumes:
      - ${OUT_DIR:-./runs/compose${STRATEGY:+-$STRATEGY}}:/out
      - coordinator:/volumes/coordinator
      - subject-05-left:/volumes/sites/subject-05-left
      - subject-05-right:/volumes/sites/subject-05-right
      - subject-06-left:/volumes/sites/subject-06-left
      - subject-06-right:/volumes/sites/subject-06-right
      - subject-07-left:/volumes/sites/subject-07-left
      - subject-07-right:/volumes/sites/subject-07-right

  coordinator:
    <<: *fedsift
    command:
      - serve
      - /keys
      - /opt/fedsift
      - --out=/out
      - --resume
      - --rounds=${ROUNDS:-10}
      - --strategy=${STRATEGY:-sift}
      - --set=fmcl.overlap=false  # each site needs the classes that it lacks from the others
      - --set=mfedmc.delta=0.5  # a fifth of six sites would be one upload a round
    restart: on-failure:5
    healthcheck:  # listening on port 9092
      test: [CMD, grep, -qE, ":2384 0+:0000 0A", /proc/net/tcp, /proc/net/tcp6]
      interval: 10s
      start_period: 60s
    volumes: ["coordinator:/keys:ro", "${OUT_DIR:-./runs/compose${STRATEGY:+-$STRATEGY}}:/out"]

  subject-05-left:
    <<: *site
    volumes: ["subject-05-left:/site:ro", "subject-05-left-store:/state"]
  subject-05-right:
    <<: *site
    volumes: ["subject-05-right:/site:ro", "subject-05-right-store:/state"]
  subject-06-left:
    <<: *site
    volumes: ["subject-06-left:/site:ro", "subject-06-left-store:/state"]
  subject-06-right:
    <<: *site
    volumes: ["subject-06-right:/site:ro", "subject-06-right-store:/state"]
  subject-07-left:
    <<: *site
    volumes: ["subject-07-left:/site:ro", "subject-07-left-store:/state"]
  subject-07-right:
    <<: *site
    volumes: ["subject-07-right:/site:ro", "subject-07-right-store:/state"]

volumes:
  coordinator:
  subject-05-left:
  subject-05-left-store:
  subject-05-right:
  subject-05-right-store:
  subject-06-left:
  subject-06-left-store:
  subject-06-right:
  subject-06-right-store:
  subject-07-left:
  subject-07-left-store:
  subject-07-right:
  subject-07-right-store:
