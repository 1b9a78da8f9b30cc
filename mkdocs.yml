site_name: msprobe_lite
strict: true
# The pages then also open from disk, without a web server.
use_directory_urls: false

theme:
  name: mkdocs
  color_mode: auto
  user_color_mode_toggle: true
  navigation_depth: 3
  # It would be loaded from another host.
  highlightjs: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to:
      - checking.md
      - stacks.md
      - results.md
      - diagnose.md
      - kernels.md
      - server.md
      - mindstudio-probe.md
  - troubleshooting.md
  - Reference:
      - reference.md
      - operators.md
  - Explanation:
      - coverage.md
      - verdict.md
      - measurements.md
  - contributing.md
