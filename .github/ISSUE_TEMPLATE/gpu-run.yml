name: A run on a GPU
description: Tell us how kvcache did on your GPUs, whether it passed or failed.
title: "GPU run: "
body:
  - type: markdown
    attributes:
      value: >-
        `docs/guides/gpu.md` describes the checks, and lists the hardware and the features that have
        not been tried. The doctor's output alone is already useful.
  - type: input
    id: hardware
    attributes:
      label: The GPUs, how many, and the driver's version
      placeholder: 2 MI300X, ROCm 7.1
    validations:
      required: true
  - type: input
    id: software
    attributes:
      label: The engine and its version, and kvcache's version or commit
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: The output of `kvcache doctor --gpu --json`
      render: json
    validations:
      required: true
  - type: textarea
    id: checks
    attributes:
      label: The result of `make gpu-test`
      description: Paste its last line, and attach the archive from `tar czf gpu-run.tar.gz results/gpu`.
  - type: textarea
    id: serving
    attributes:
      label: If you served a real model, its command and the output of `kvcache bench serve`
      render: text
