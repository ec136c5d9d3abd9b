name: tokendyno gate
description: Fail the job if a candidate LLM server is slower than a baseline.
branding:
  icon: activity
  color: blue

inputs:
  baseline:
    description: A run folder, an engine, a URL, or a label in the plan.
    required: true
  candidate:
    description: Likewise.
    required: true
  baseline-command:
    description: The program that starts the baseline, such as another checkout's.
  candidate-command:
    description: Likewise.
  plan:
    description: A plan file.
  budget:
    description: The gate ends within this time.
    default: 5m
  margin:
    description: The slowdown to allow.
    default: 5%
  args:
    description: More of the gate's options. They are split at spaces and quotes, and never expanded.
  extras:
    description: Extras of tokendyno to install, such as engine for the reference engine.
  out:
    description: The run folder.
    default: runs/gate
  artifact-name:
    description: The artifact's name. By default it starts with tokendyno-gate and is unique.
  upload:
    description: >-
      What to keep as an artifact. "results" is safe to publish. "all" adds the requests, which may
      hold your prompts, and the engines' logs. "none" keeps nothing.
    default: results

outputs:
  exit-code:
    description: 0 pass, 1 regression, 2 bad input, 3 inconclusive, 4 not comparable.
    value: ${{ steps.gate.outputs.exit-code }}
  artifact-name:
    description: The name under which the run was kept.
    value: ${{ steps.artifact.outputs.name }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.11"
        update-environment: false  # The servers under test keep the job's own Python.

    - name: Install tokendyno
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        EXTRAS: ${{ inputs.extras }}
      run: |
        # On a self-hosted runner, this Python cannot find its own library.
        library="$(dirname "$PYTHON")/../lib"
        export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$library"
        "$PYTHON" -m venv "$RUNNER_TEMP/tokendyno"
        ln -sfn "$library" "$RUNNER_TEMP/tokendyno/python-lib"
        "$RUNNER_TEMP/tokendyno/bin/pip" install --quiet \
          --constraint "$GITHUB_ACTION_PATH/constraints.txt" "$GITHUB_ACTION_PATH${EXTRAS:+[$EXTRAS]}"

    # The gate writes the step summary itself.
    - id: gate
      name: Run the gate
      shell: bash
      env:
        BASELINE: ${{ inputs.baseline }}
        CANDIDATE: ${{ inputs.candidate }}
        BASELINE_COMMAND: ${{ inputs.baseline-command }}
        CANDIDATE_COMMAND: ${{ inputs.candidate-command }}
        PLAN: ${{ inputs.plan }}
        BUDGET: ${{ inputs.budget }}
        MARGIN: ${{ inputs.margin }}
        ARGS: ${{ inputs.args }}
        OUT: ${{ inputs.out }}
        UPLOAD: ${{ inputs.upload }}
      run: |
        finish() { echo "exit-code=$1" >>"$GITHUB_OUTPUT"; exit "$1"; }
        refuse() { echo "::error::$1" >&2; finish 2; }
        case "$UPLOAD" in results | all | none) ;; *) refuse "upload takes results, all or none." ;; esac
        home="$RUNNER_TEMP/tokendyno"
        program="$home/bin/tokendyno" python="$home/bin/python"
        [ -x "$program" ] || program=tokendyno
        [ -x "$python" ] || python=python3
        if [ -d "$home/python-lib" ]; then
          export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$home/python-lib"
        fi
        words=("--baseline=$BASELINE" "--candidate=$CANDIDATE" "--out=$OUT")
        words+=(${BUDGET:+"--budget=$BUDGET"} ${MARGIN:+"--margin=$MARGIN"})
        words+=(${BASELINE_COMMAND:+"--baseline-command=$BASELINE_COMMAND"})
        words+=(${CANDIDATE_COMMAND:+"--candidate-command=$CANDIDATE_COMMAND"})
        more=$(mktemp)
        "$python" -I -c 'import os, shlex; print(*(w + "\0" for w in shlex.split(os.environ["ARGS"])), sep="", end="")' >"$more" 2>/dev/null ||
          refuse "args has an unclosed quote or ends in a backslash. Put a word that has an apostrophe in double quotes."
        while IFS= read -r -d '' word; do words+=("$word"); done <"$more"
        rm "$more"
        code=0
        "$program" gate "${words[@]}" ${PLAN:+-- "$PLAN"} || code=$?
        finish "$code"

    - id: artifact
      name: Choose what to keep
      if: always() && (inputs.upload == 'results' || inputs.upload == 'all')
      shell: bash
      env:
        NAME: ${{ inputs.artifact-name }}
        OUT: ${{ inputs.out }}
        UPLOAD: ${{ inputs.upload }}
      run: |
        path="$OUT"
        if [ "$UPLOAD" != all ]; then
          path=$(mktemp -d "$RUNNER_TEMP/tokendyno-results.XXXXXX")
          for name in results.json plan.toml report.md report.html charts gate.md gate.html junit.xml; do
            if [ -e "$OUT/$name" ]; then cp -R -- "$OUT/$name" "$path"; fi
          done
          # A later gate needs these. They answer tokendyno's own prompts, never the workload's.
          for file in "$OUT"/engines/*.answers.json; do
            if [ -e "$file" ]; then mkdir -p "$path/engines" && cp -- "$file" "$path/engines"; fi
          done
        fi
        # Two uploads of one name collide, as the jobs of a matrix would.
        echo "name=${NAME:-tokendyno-gate-$GITHUB_JOB-$RANDOM$RANDOM}" >>"$GITHUB_OUTPUT"
        echo "path=$path" >>"$GITHUB_OUTPUT"

    - if: always() && steps.artifact.outcome == 'success'
      uses: actions/upload-artifact@v7
      with:
        name: ${{ steps.artifact.outputs.name }}
        path: ${{ steps.artifact.outputs.path }}
