# A tag such as v0.2.0 publishes the images and the chart to the owner's packages on GitHub, and
# makes a release with the wheel, the chart and the schema.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yaml

  names:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.names.outputs.version }}
      registry: ${{ steps.names.outputs.registry }}
    steps:
      - uses: actions/checkout@v5
      - id: names
        name: Check that the tag is the project's version
        run: |
          version=${GITHUB_REF_NAME#v}
          grep --fixed-strings --line-regexp "version = \"$version\"" pyproject.toml
          echo "version=$version" >>"$GITHUB_OUTPUT"
          echo "registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_OUTPUT"

  images:
    needs: [test, names]
    strategy:
      fail-fast: false
      matrix:
        # Each architecture is built on a runner of its own kind. Most Ascend servers are Arm.
        arch: [amd64, arm64]
        image:
          - {file: operator, for: "", suffix: ""}
          - {file: runtime, for: cpu, suffix: ""}
          - {file: runtime, for: cuda, suffix: -cuda}
          - {file: runtime, for: cuda12, suffix: -cuda12}
          - {file: runtime, for: ascend, suffix: -ascend}
        # A vendor's image is built only for the architecture that its servers usually have.
        include:
          - {arch: amd64, image: {file: vllm-omni, for: cuda, suffix: -cuda}}
          - {arch: arm64, image: {file: vllm-omni, for: ascend, suffix: -ascend}}
    # The variables name larger runners, for when a standard one has too little disk.
    runs-on: >-
      ${{ matrix.arch == 'arm64' && (vars.ARM64_RUNNER || 'ubuntu-24.04-arm')
      || vars.AMD64_RUNNER || 'ubuntu-24.04' }}
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v5
      # A hosted runner is promised only 14 GB. BuildKit holds each layer both packed and unpacked,
      # which for CUDA or a vendor's image is more than that.
      - if: matrix.image.suffix != '' && runner.environment == 'github-hosted'
        name: Make room for a large image
        run: |
          sudo rm -rf /opt/{az,ghc,google,hostedtoolcache,microsoft} /usr/lib/{jvm,llvm-*} \
            /usr/local/{.ghcup,julia*,lib/android,share/powershell} \
            /usr/share/{dotnet,miniconda,swift}
          docker system prune --all --force
          df -h /var/lib/docker
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      # With the last release's layers as the cache, a node pulls only what has changed.
      - uses: docker/build-push-action@v6
        env:
          IMAGE: ${{ needs.names.outputs.registry }}/omnistage-${{ matrix.image.file }}
          VARIANT: ${{ matrix.image.suffix }}-${{ matrix.arch }}
        with:
          context: .
          file: docker/${{ matrix.image.file }}.Dockerfile
          build-args: FOR=${{ matrix.image.for }}
          platforms: linux/${{ matrix.arch }}
          tags: ${{ env.IMAGE }}:${{ needs.names.outputs.version }}${{ env.VARIANT }}
          cache-from: type=registry,ref=${{ env.IMAGE }}:cache${{ env.VARIANT }}
          cache-to: type=registry,ref=${{ env.IMAGE }}:cache${{ env.VARIANT }}
          push: true

  release:
    needs: [names, images]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      VERSION: ${{ needs.names.outputs.version }}
      REGISTRY: ${{ needs.names.outputs.registry }}
    steps:
      - uses: actions/checkout@v5
      - uses: azure/setup-helm@v4
      - name: Give each image one tag for all its architectures
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          for image in "operator:$VERSION" "runtime:$VERSION"{,-cuda,-cuda12,-ascend}; do
            tag=$REGISTRY/omnistage-$image
            docker buildx imagetools create --tag "$tag" "$tag"-{amd64,arm64}
          done
          tag=$REGISTRY/omnistage-vllm-omni:$VERSION
          docker buildx imagetools create --tag "$tag-cuda" "$tag-cuda-amd64"
          docker buildx imagetools create --tag "$tag-ascend" "$tag-ascend-arm64"
      - name: Build the wheel
        run: pipx run build --wheel
      - name: Package the chart, with this release's images as its defaults
        run: |
          sed -i -E "s#: (omnistage-(operator|runtime)):.*#: $REGISTRY/\1:$VERSION#" \
            charts/omnistage/values.yaml
          helm package charts/omnistage --version "$VERSION" --app-version "$VERSION" -d dist
      - name: Publish
        run: |
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm push "dist/omnistage-$VERSION.tgz" "oci://$REGISTRY/charts"
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes \
            dist/* crds/manifest.schema.json
