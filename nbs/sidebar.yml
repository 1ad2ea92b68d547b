website:
  sidebar:
    contents:
      - index.ipynb
      - section: Guides
        contents:
          - guides/tutorial.ipynb
          - guides/method.ipynb
          - guides/own-data.ipynb
          - guides/finding.ipynb
          - guides/repairing.ipynb
          - guides/studies.ipynb
          - guides/removing.ipynb
          - guides/mlflow.ipynb
          - guides/deploying.ipynb
      - section: Look-up
        contents:
          - guides/reference.ipynb
          - guides/formats.ipynb
          - guides/departures.ipynb
          - guides/results.ipynb
          - guides/speed.ipynb
      - section: Source
        contents:
          - api/package.ipynb
          - section: common
            contents: api/common/*.ipynb
          - section: options
            contents: api/options/*.ipynb
          - section: data
            contents: api/data/*.ipynb
          - section: networks
            contents: api/networks/*.ipynb
          - section: analysis
            contents: api/analysis/*.ipynb
          - section: training
            contents: api/training/*.ipynb
          - section: training/fast
            contents: api/training/fast/*.ipynb
          - section: mitigation
            contents: api/mitigation/*.ipynb
          - section: audit
            contents: api/audit/*.ipynb
          - section: store
            contents: api/store/*.ipynb
          - section: store/mirror
            contents: api/store/mirror/*.ipynb
          - section: results
            contents: api/results/*.ipynb
          - section: runs
            contents: api/runs/*.ipynb
          - section: commands
            contents: api/commands/*.ipynb
          - section: studies
            contents: api/studies/*.ipynb
          - section: cli
            contents: api/cli/*.ipynb
