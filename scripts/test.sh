#!/bin/bash
# test.sh TIER...: runs each tier to its end, then prints each one's result.
# A tier that this machine cannot run is named, and with CI=true it is a failure.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
trap 'exit 130' INT
unset PYTHONDONTWRITEBYTECODE # otherwise hundreds of processes would each compile the project
export OMP_WAIT_POLICY=PASSIVE # otherwise idle torch threads would spin, and slow other tests

run() {
  case $1 in
  style) ruff check && ruff format --check && lint-imports ;;
  types) mypy ;;
  chart) helm lint --strict charts/omnistage ;;
  workflows) actionlint && shellcheck docker/*.sh scripts/*.sh ;;
  unit)
    pytest -n 4 --dist loadgroup tests \
      --ignore=tests/{checkpoints,clients,kernels,models,packaging,speech,vllm}
    ;;
  clients) pytest --durations=5 tests/clients ;;
  models) pytest --durations=5 tests/speech && pytest --durations=5 tests/models ;;
  checkpoints) pytest --durations=5 tests/checkpoints ;;
  kernels) TRITON_INTERPRET=1 pytest -n 2 tests/kernels ;;
  packaging) pytest -n 2 --dist loadfile --durations=5 tests/packaging ;;
  vllm) pytest --durations=5 tests/vllm ;;
  e2e) python -m e2e.cluster run e2e/run.sh ;;
  images) python -m e2e.cluster run pytest -s e2e/readme_path.py ;;
  *) echo "there is no tier $1" >&2 && false ;;
  esac
}

has() { command -v "$1" >/dev/null || { echo "$1 is not installed" && false; }; }

# Fails, and prints why, if this machine cannot run the tier.
can_run() {
  case $1 in
  chart) has helm ;;
  workflows) has actionlint && has shellcheck ;;
  clients) has node && has chromium ;;
  kernels) python -c "import triton" 2>/dev/null || { echo "Triton needs Linux" && false; } ;;
  checkpoints) python -m tests.checkpoints.folder 2>&1 ;;
  vllm) python -m tests.vllm.interpreter 2>&1 ;;
  e2e | images) python -m e2e.cluster check 2>&1 ;;
  esac
}

status=0 summary=
for tier in "$@"; do
  echo "== $tier"
  SECONDS=0
  if ! reason=$(can_run "$tier"); then
    outcome="NOT RUN: $reason"
    [[ ${CI:-} != true ]] || status=1
  elif run "$tier"; then
    outcome="passed in $SECONDS s"
  else
    outcome=FAILED status=1
  fi
  summary+=$(printf '\n%-10s %s' "$tier" "$outcome")
done
echo "$summary"
exit $status
