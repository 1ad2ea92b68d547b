website:
  sidebar:
    contents:
      - index.ipynb
      - section: Guides
        contents:
          - guides/tutorial.ipynb
          - guides/method.ipynb
          - guides/own-data.ipynb
          - guides/studies.ipynb
          - guides/removing.ipynb
          - guides/mlflow.ipynb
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
          - api/common.ipynb
          - section: data
            contents: api/data/*.ipynb
          - section: networks
            contents: api/networks/*.ipynb
          - section: analysis
            contents: api/analysis/*.ipynb
          - section: training
            contents: api/training/*.ipynb
          - section: mitigation
            contents: api/mitigation/*.ipynb
          - section: experiments
            contents: api/experiments/*.ipynb
          - section: cli
            contents: api/cli/*.ipynb
