# Fails a pull request that makes a Triton kernel worse. Copy it to .github/workflows/.
# It expects launch.py and bench.py at the top of the repository, and mpt's wheel in .github/:
#     pip wheel --no-deps --wheel-dir .github PATH/TO/MPT
name: gate
on: pull_request
permissions:
  contents: read

jobs:
  audit:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2  # HEAD is the pull request merged into its target, and HEAD^ is that target.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: pip install .github/mpt_kernels-*.whl
      - name: Gate
        run: |
          if git cat-file -e HEAD^:launch.py; then
            mpt gate --against HEAD^ --fail-on clear --markdown "$GITHUB_STEP_SUMMARY" -- mpt audit launch.py --json {json}
          else
            mpt audit launch.py  # This pull request adds the script, so there is nothing to compare with.
          fi

  # Runs once the repository variable GPU_RUNNER holds a runner's label, and never a fork's code.
  time:
    if: vars.GPU_RUNNER != '' && github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ${{ vars.GPU_RUNNER }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: pip install .github/mpt_kernels-*.whl
      - name: Gate
        run: |
          if git cat-file -e HEAD^:bench.py; then
            mpt gate --against HEAD^ --markdown "$GITHUB_STEP_SUMMARY" -- python bench.py {json}
          else
            python bench.py "$RUNNER_TEMP/run.json"
          fi
