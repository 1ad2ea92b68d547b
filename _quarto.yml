project:
  type: website

format:
  html:
    theme: cosmo
    toc: true
    format-links: false
    html-math-method: plain
    include-in-header:
      text: "<style>.cell-output img {max-width: 100%} .cell-output {overflow-x: auto}</style>"

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 2

metadata-files: [nbdev.yml, sidebar.yml]
