apiVersion: v2
name: weighbridge
description: Converts model checkpoints, and proves that the result works before it is published
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
