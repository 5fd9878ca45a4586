# docs/releasing.md. A tag such as v0.1.0 publishes to wherever there are credentials for.
# A run by hand only builds and tests.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  REGISTRY: ${{ vars.REGISTRY }}
  REGISTRY_USER: ${{ vars.REGISTRY_USER }}
  TO_PYPI: ${{ github.event_name == 'push' && secrets.PYPI_TOKEN != '' }}
  TO_REGISTRY: ${{ github.event_name == 'push' && secrets.REGISTRY_PASSWORD != '' }}

jobs:
  check:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.version.outputs.version }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - name: Check the tag and the settings
        id: version
        run: |
          version=$(cargo pkgid --package kvcache-sidecar | sed 's/.*[#@]//')
          if [ "$GITHUB_REF_TYPE" = tag ] && [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "::error::the tag is $GITHUB_REF_NAME, but Cargo.toml has $version"
            exit 1
          fi
          if [ "$TO_REGISTRY" = true ] && { [ -z "$REGISTRY" ] || [ -z "$REGISTRY_USER" ]; }; then
            echo "::error::REGISTRY_PASSWORD is set, so set the variables REGISTRY and REGISTRY_USER too"
            exit 1
          fi
          if [ "$REGISTRY" != "${REGISTRY,,}" ]; then
            echo "::error::the variable REGISTRY must be in lower case"
            exit 1
          fi
          echo "version=$version" >> "$GITHUB_OUTPUT"
      - run: cargo install --locked cargo-deny@0.19.0
      - run: cargo deny --locked check licenses sources

  packages:
    needs: check
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          # cargo cannot install from a shallow clone.
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - name: Make room for vLLM and the builds
        run: sudo rm -rf /usr/local/.ghcup /usr/local/lib/android /usr/share/dotnet
      - run: make test-install
      - name: Keep only one of the two sdists, since they have the same name
        if: runner.arch == 'ARM64'
        run: rm dist/*.tar.gz
      - uses: actions/upload-artifact@v4
        with:
          name: packages-${{ runner.arch }}
          path: dist/kvcache*
          if-no-files-found: error

  images:
    needs: [check, packages]
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, arch: amd64}
          - {runner: ubuntu-24.04-arm, arch: arm64}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    env:
      TAG: ${{ needs.check.outputs.version }}-${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Make room for vLLM's image
        run: sudo rm -rf /opt/hostedtoolcache /usr/local/.ghcup /usr/local/lib/android /usr/share/dotnet
      - name: Build the images
        run: |
          docker build -f deploy/Dockerfile -t kvcache .
          docker build -f deploy/Dockerfile -t vllm-kvcache --target vllm .
          docker run --rm kvcache --version
          docker run --rm --entrypoint python3 vllm-kvcache -c 'import kvcache_connector._native'
      - name: Push the images
        if: env.TO_REGISTRY == 'true'
        env:
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          printenv REGISTRY_PASSWORD | docker login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin
          for image in kvcache vllm-kvcache; do
            docker tag "$image" "$REGISTRY/$image:$TAG"
            docker push "$REGISTRY/$image:$TAG"
          done

  publish:
    needs: [check, images]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      VERSION: ${{ needs.check.outputs.version }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v5
        with:
          pattern: packages-*
          merge-multiple: true
          path: dist
      - name: Package the chart
        run: |
          if [ "$TO_REGISTRY" = true ]; then
            sed -i "s|^  repository: \"\"|  repository: $REGISTRY/kvcache|" deploy/helm/kvcache/values.yaml
          fi
          helm package deploy/helm/kvcache --version "$VERSION" --app-version "$VERSION" --destination dist
          cd dist
          sha256sum kvcache* > SHA256SUMS
      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: dist/
      - name: Publish the images and the chart
        if: env.TO_REGISTRY == 'true'
        env:
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          printenv REGISTRY_PASSWORD | docker login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin
          printenv REGISTRY_PASSWORD | helm registry login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin
          for image in "$REGISTRY/kvcache:$VERSION" "$REGISTRY/vllm-kvcache:$VERSION"; do
            docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
          done
          helm push "dist/kvcache-$VERSION.tgz" "oci://$REGISTRY/charts"
      # PyPI never takes the same file name twice, so this comes after the steps that can be repeated.
      - name: Publish the Python package
        if: env.TO_PYPI == 'true'
        env:
          TWINE_USERNAME: __token__
          TWINE_PASSWORD: ${{ secrets.PYPI_TOKEN }}
        run: pipx run twine==7.0.0 upload --non-interactive --skip-existing dist/kvcache_sidecar-*
      - name: Draft the release
        if: github.event_name == 'push'
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes dist/*
