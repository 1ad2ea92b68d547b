project:
  type: website

format:
  html:
    theme: cosmo
    toc: true
    format-links: false
    html-math-method: plain
    code-overflow: wrap
    tbl-colwidths: false
    fontsize: 15px
    grid:
      body-width: 1050px
      margin-width: 200px
    include-in-header:
      text: |
        <style>
        .cell-output img {max-width: 100%} .cell-output {overflow-x: auto}
        .cell-output pre code, pre > code.sourceCode {white-space: pre-wrap}
        </style>

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 2

metadata-files: [nbdev.yml, sidebar.yml]
