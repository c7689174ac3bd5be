# Build with `adapterbook build`, which lays your executed notebooks over the stored ones.
title: adapterbook
author: the adapterbook contributors
copyright: "2026"
only_build_toc_files: true
exclude_patterns: [_build, _runs, .venv, "**.ipynb_checkpoints"]
execute:
  execute_notebooks: "off"
parse:
  myst_enable_extensions: [amsmath, colon_fence, deflist, dollarmath, substitution]
sphinx:
  recursive_update: true  # or the theme's options below drop the front page from the sidebar
  extra_extensions:
    - sphinx.ext.autodoc
    - sphinx.ext.napoleon
    - sphinx.ext.viewcode
    - sphinx-mathjax-offline
  config:
    autodoc_member_order: bysource
    autodoc_typehints: description
    autodoc_typehints_description_target: documented
    copybutton_line_continuation_character: \
    copybutton_prompt_text: "$ "
    html_css_files: [book.css]
    html_js_files: [book.js]
    html_static_path: [book/_static]
    html_theme_options:
      navbar_persistent: []  # or there are two search boxes
    myst_heading_anchors: 3
    nb_code_prompt_hide: Hide the code
    nb_code_prompt_show: Show the code
