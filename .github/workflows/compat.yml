# Runs `make compat` on each vLLM release that has not passed it yet. A run by hand takes them all.
name: compat

on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  list:
    runs-on: ubuntu-24.04
    outputs:
      releases: ${{ steps.list.outputs.releases }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - id: list
        shell: bash
        run: |
          releases=$(sh scripts/vllm-releases.sh | jq --raw-input --null-input --compact-output '[inputs]')
          echo "releases=$releases" >> "$GITHUB_OUTPUT"

  check:
    needs: list
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        release: ${{ fromJSON(needs.list.outputs.releases) }}
    env:
      VLLM_RELEASE: ${{ matrix.release }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # The cache saves this mark only if the job passes.
      - id: passed
        if: github.event_name == 'schedule'
        uses: actions/cache@v4
        with:
          path: compat-passed
          key: compat-passed-${{ matrix.release }}
      - if: steps.passed.outputs.cache-hit != 'true'
        uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - if: steps.passed.outputs.cache-hit != 'true'
        uses: mamba-org/setup-micromamba@v2
      - if: steps.passed.outputs.cache-hit != 'true'
        run: |
          # Two installations of vLLM need more room than a runner has.
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet
          rustup toolchain install 1.95 --profile minimal && rustup default 1.95
          make compat RELEASES="$VLLM_RELEASE"
          touch compat-passed
