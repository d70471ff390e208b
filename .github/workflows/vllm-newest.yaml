# Tries the engines on the newest releases of vLLM and vLLM-Omni, to learn of a break before users do.
name: Newest vLLM

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - project: vllm
            tests: test_chat.py test_media.py test_options.py weekly_images.py
          - project: vllm-omni
            tests: test_import.py test_omni_connector.py test_omni_render.py weekly_omni.py
    name: ${{ matrix.project }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      UV_TORCH_BACKEND: cpu
      PROJECT: ${{ matrix.project }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Install omnistage
        run: |
          python -m venv .venv
          .venv/bin/pip install --constraint constraints.txt uv
          .venv/bin/uv pip install --constraints constraints.txt torch
          make install
      - name: Install the newest release, with vLLM's CPU wheel
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          python -m venv "$RUNNER_TEMP/vllm"
          python=$RUNNER_TEMP/vllm/bin/python
          packages=(av scipy soundfile)
          if [ "$PROJECT" = vllm ]; then
            tag=$(gh release view --repo vllm-project/vllm --json tagName --jq .tagName)
          else
            # Candidates count too. Each release is made for the vLLM of the same minor version.
            "$python" -m pip install --pre --no-deps vllm-omni
            version=$("$python" -c 'import importlib.metadata as m; print(m.version("vllm-omni"))')
            tag=v$(cut -d . -f 1,2 <<<"$version").0
            packages+=("vllm-omni==$version")
          fi
          gh release download "$tag" --repo vllm-project/vllm --dir "$RUNNER_TEMP/wheel" \
            --pattern 'vllm-*+cpu-*x86_64.whl'
          .venv/bin/uv pip install --python "$python" "$RUNNER_TEMP"/wheel/*.whl "${packages[@]}"
          "$python" -m pip list | grep -i '^vllm' >>"$GITHUB_STEP_SUMMARY"

          # vLLM's CPU wheel needs Intel's OpenMP library to be loaded first.
          printf '#!/bin/sh\nLD_PRELOAD=%s exec %s "$@"\n' "$RUNNER_TEMP/vllm/lib/libiomp5.so" "$python" \
            >"$RUNNER_TEMP/python"
          chmod +x "$RUNNER_TEMP/python"
      - name: Run the tests
        env:
          OMNISTAGE_VLLM_PYTHON: ${{ runner.temp }}/python
          TESTS: ${{ matrix.tests }}
        run: |
          read -ra files <<<"$TESTS"
          export PATH=$PWD/.venv/bin:$PATH
          # The examples are imports of one release's deploy files, so another's differ.
          pytest "${files[@]/#/tests/vllm/}" -k 'not what_its_command_prints'
