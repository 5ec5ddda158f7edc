name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"

permissions:
  contents: read

env:
  CARGO_INCREMENTAL: "0"

jobs:
  xtask:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # The whole crash sweep, the packages and the fuzzing are slow, so they run once a week.
        task: ${{ fromJSON(github.event_name == 'schedule' && '["ci", "compat", "darwin", "crash", "packages", "fuzz"]' || '["ci", "compat", "darwin"]') }}
    defaults:
      run:
        shell: bash -el {0}
    steps:
      - uses: actions/checkout@v4
        with:
          # `compat` needs the released commit.
          fetch-depth: 0
      - run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt && rustup default 1.95
      - uses: Swatinem/rust-cache@v2
      - uses: actions/setup-node@v4
        with:
          node-version: 20
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: tools
          create-args: actionlint cargo-deny cargo-machete postgresql ruff shellcheck temporalio-cli
      # Ubuntu keeps user namespaces from ordinary users, and the sandbox closes the network with one.
      - run: sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0
      - if: matrix.task == 'compat'
        run: cargo install --locked cargo-semver-checks@0.51.0
      - if: matrix.task == 'ci'
        run: .ci/run
      - if: matrix.task != 'ci'
        run: cargo xtask ${{ matrix.task }}

  macos:
    runs-on: macos-15
    timeout-minutes: 90
    defaults:
      run:
        shell: bash -el {0}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - uses: Swatinem/rust-cache@v2
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: tools
          create-args: postgresql temporalio-cli
      - run: cargo demo
      - run: cargo xtask portable
