apiVersion: v2
name: memwarden
description: Holds each container on a shared GPU to its memory limit, and shows who holds what
type: application
version: 0.1.0
appVersion: 0.1.0
# The first release with appArmorProfile.
kubeVersion: ">=1.30.0-0"
