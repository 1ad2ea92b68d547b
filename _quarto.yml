project:
  type: website

format:
  html:
    theme: [cosmo, site/theme.scss]
    filters: [site/pages.lua]
    include-in-header: site/search.html
    toc: true
    format-links: false
    html-math-method: mathml
    code-overflow: wrap
    tbl-colwidths: false
    fontsize: 15px
    grid:
      body-width: 1050px
      margin-width: 200px

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating

metadata-files: [nbdev.yml, sidebar.yml]
