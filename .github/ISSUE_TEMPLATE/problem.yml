name: A problem
description: kvcache fails, misses when it should hit, is slow, or gives a wrong answer.
body:
  - type: markdown
    attributes:
      value: >-
        `docs/guides/troubleshooting.md` explains most log messages. The outputs below hold no prompts,
        but they do name your models and paths, so read them before you post them.
  - type: textarea
    id: what
    attributes:
      label: What happened, and what did you expect?
    validations:
      required: true
  - type: textarea
    id: commands
    attributes:
      label: The commands that start the daemon and the engine
      description: Leave out passwords and tokens.
      render: shell
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: The output of `kvcache doctor --json`
      description: Run it in the engine's environment or container. On a GPU, add `--gpu`.
      render: json
    validations:
      required: true
  - type: textarea
    id: status
    attributes:
      label: The output of `kvcache status` and `kvcache explain`
      description: If the daemon runs.
      render: text
  - type: textarea
    id: logs
    attributes:
      label: The daemon's log, and the lines of the engine's log that contain `kvcache:`
      render: text
