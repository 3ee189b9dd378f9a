# Written by `harness init --github`, and yours to edit. Make `report` the required check.
name: harness

on:
  push:
    branches: [main, master]
  pull_request:
  merge_group:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      sweep:
        description: A sweep to run in place of the matrix

permissions:
  contents: read

env:
  # What pip installs the harness from: a wheel, a folder or git+URL@COMMIT.
  HARNESS_REQUIREMENT: ""
  # The sweep that the schedule runs. With none, it runs the matrix.
  NIGHTLY_SWEEP: "@SWEEP@"
  # With "true", a pull request from a fork may run on your self-hosted runners.
  HARNESS_TRUST_FORKS: "false"

defaults:
  run:
    shell: bash

jobs:
  plan:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
      builds: ${{ steps.plan.outputs.builds }}
      report: ${{ steps.plan.outputs.report }}
      history: ${{ steps.plan.outputs.history }}
      release1: ${{ steps.plan.outputs.release1 }}
      release2: ${{ steps.plan.outputs.release2 }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Install the harness
        run: sh .github/install-harness.sh
      # Add options such as --cell, --runtime, --registry and --source here. The other jobs follow.
      - name: Plan the jobs
        id: plan
        env:
          SWEEP: ${{ github.event_name == 'schedule' && env.NIGHTLY_SWEEP || inputs.sweep }}
        run: |
          if [ -z "$SWEEP" ]; then
            harness pipeline --provider github --outputs "$GITHUB_OUTPUT" @OPTIONS@
          else
            harness pipeline --provider github --outputs "$GITHUB_OUTPUT" --sweep "$SWEEP" --fail-on new @SWEEP_OPTIONS@
          fi
      - name: Check the pins
        if: steps.plan.outputs.check
        env:
          HARNESS_STEP: ${{ steps.plan.outputs.check }}
        run: harness github step

  # With --registry, this builds and pushes each image that is not there yet.
  build:
    name: ${{ matrix.name }}
    needs: plan
    if: needs.plan.outputs.builds
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.builds) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: ${{ matrix.minutes }}
    steps: &matrix-steps
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Install the harness
        env:
          HARNESS_EXTRA: ${{ matrix.extra }}
        run: sh .github/install-harness.sh
      # Without a password, the runner has to be logged in already. The user is no secret, since
      # GitHub withholds an output that contains one, and the plan's have the registry's path.
      - name: Log in to the registry
        id: login
        if: matrix.registry
        env:
          SERVER: ${{ matrix.registry }}
          LOGIN: ${{ vars.HARNESS_REGISTRY_USER }}
          PASSWORD: ${{ secrets.HARNESS_REGISTRY_PASSWORD }}
        run: |
          if [ -n "$PASSWORD" ]; then
            printenv PASSWORD | docker login --username "$LOGIN" --password-stdin "$SERVER"
            echo "server=$SERVER" >>"$GITHUB_OUTPUT"
          fi
      # With exec, a timeout's signal reaches the harness, which then writes its reports.
      - name: Run the harness
        env:
          HARNESS_STEP: ${{ toJSON(matrix) }}
        run: exec harness github step
      - name: Log out of the registry
        if: always() && steps.login.outputs.server
        env:
          SERVER: ${{ steps.login.outputs.server }}
        run: docker logout "$SERVER"
      - name: Prepare the upload
        if: always()
        run: harness github before-upload
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: harness-${{ matrix.key }}-${{ github.run_attempt }}
          path: harness-results
          include-hidden-files: true
          # An image that is there already leaves no log.
          if-no-files-found: ${{ matrix.kind == 'build' && 'ignore' || 'error' }}

  test:
    name: ${{ matrix.name }}
    needs: [plan, build]
    # One image that fails to build does not keep the other cells from being tested.
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: ${{ matrix.minutes }}
    steps: *matrix-steps

  # These four run only with a [[hold]]. A release job picks the jobs whose gates have passed.
  release1:
    needs: [plan, test]
    if: ${{ !cancelled() && needs.plan.result == 'success' && needs.plan.outputs.release1 }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    permissions:
      actions: read
      contents: read
    env:
      HARNESS_STEP: ${{ needs.plan.outputs.release1 }}
    outputs:
      matrix: ${{ steps.release.outputs.matrix }}
    steps: &release-steps
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Install the harness
        run: sh .github/install-harness.sh
      - uses: actions/download-artifact@v8
        id: download
        continue-on-error: true
        with:
          pattern: harness-test-*
          path: harness-results
          merge-multiple: true
      # After a re-run, an earlier attempt's artifacts may need the token.
      - name: Download again, with a token
        if: steps.download.outcome == 'failure'
        uses: actions/download-artifact@v8
        with:
          pattern: harness-test-*
          path: harness-results
          merge-multiple: true
          github-token: ${{ github.token }}
      - name: Release the held jobs
        id: release
        run: harness github step

  held1:
    name: ${{ matrix.name }}
    needs: release1
    if: ${{ !cancelled() && needs.release1.outputs.matrix }}
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.release1.outputs.matrix) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: ${{ matrix.minutes }}
    steps: *matrix-steps

  release2:
    needs: [plan, held1]
    if: ${{ !cancelled() && needs.plan.result == 'success' && needs.plan.outputs.release2 }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    permissions:
      actions: read
      contents: read
    env:
      HARNESS_STEP: ${{ needs.plan.outputs.release2 }}
    outputs:
      matrix: ${{ steps.release.outputs.matrix }}
    steps: *release-steps

  held2:
    name: ${{ matrix.name }}
    needs: release2
    if: ${{ !cancelled() && needs.release2.outputs.matrix }}
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.release2.outputs.matrix) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: ${{ matrix.minutes }}
    steps: *matrix-steps

  report:
    needs: [plan, build, test, release1, held1, release2, held2]
    # Even in a cancelled run, because a required check that is skipped counts as passed.
    if: always()
    runs-on: ubuntu-latest
    timeout-minutes: 20
    permissions:
      actions: read
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Install the harness
        run: sh .github/install-harness.sh
      - uses: actions/download-artifact@v8
        id: download
        continue-on-error: true
        with:
          pattern: harness-test-*
          path: harness-results
          merge-multiple: true
      - name: Download again, with a token
        id: again
        continue-on-error: true
        if: steps.download.outcome == 'failure'
        uses: actions/download-artifact@v8
        with:
          pattern: harness-test-*
          path: harness-results
          merge-multiple: true
          github-token: ${{ github.token }}
      # A sweep and a metric's tolerance are judged by the history of earlier runs.
      - name: Restore the history
        id: history
        continue-on-error: true
        if: needs.plan.outputs.history
        uses: actions/cache/restore@v5
        with:
          path: harness-results/report/history.db
          key: ${{ needs.plan.outputs.history }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: |
            ${{ needs.plan.outputs.history }}-
            harness-history-
      - name: Report
        env:
          HARNESS_STEP: ${{ needs.plan.outputs.report }}
          PLAN_RESULT: ${{ needs.plan.result }}
          BUILD_RESULT: ${{ needs.build.result }}
          DOWNLOAD_RESULT: ${{ steps.again.outcome }}
          TEST_RESULT: ${{ needs.test.result }}
          HELD_RESULTS: >-
            ${{ needs.release1.result }} ${{ needs.held1.result }}
            ${{ needs.release2.result }} ${{ needs.held2.result }}
          HISTORY_RESULT: ${{ steps.history.outcome }}
        run: harness github step
      - name: Save the history
        if: always() && steps.history.outcome == 'success'
        uses: actions/cache/save@v5
        with:
          path: harness-results/report/history.db
          key: ${{ needs.plan.outputs.history }}-${{ github.run_id }}-${{ github.run_attempt }}
      # A save that fails only warns, and then no run would ever have a history.
      - name: Check that the history was saved
        if: needs.plan.outputs.history
        uses: actions/cache/restore@v5
        with:
          path: harness-results/report/history.db
          key: ${{ needs.plan.outputs.history }}-${{ github.run_id }}-${{ github.run_attempt }}
          lookup-only: true
          fail-on-cache-miss: true
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: harness-report-${{ github.run_attempt }}
          path: harness-results/report
          include-hidden-files: true
