apiVersion: v2
name: omnistage
description: An operator that serves models made of stages, each scaled on its own accelerators
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
keywords: [inference, multimodal, operator]
