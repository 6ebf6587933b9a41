# Builds and checks the app for each system. A tag such as v0.1.0 also drafts a release.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    name: ${{ matrix.system }}, ${{ matrix.kind }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # An app runs on its builder's system and on later ones, so these are the oldest that will last.
        system: [ubuntu-24.04, windows-2022]
        kind: [cpu, cuda]
        include:
          - { system: macos-15, kind: cpu }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: test "$GITHUB_REF_NAME" = "v$(python -c 'import fissure; print(fissure.__version__, end="")')"
      - name: Make room for CUDA
        if: runner.os == 'Linux' && matrix.kind == 'cuda'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - name: Install Qt's libraries and a virtual screen
        if: runner.os == 'Linux'
        run: |
          python -c 'import bootstrap; bootstrap.install_system_packages()'
          sudo apt-get update
          sudo apt-get install --yes xvfb xdotool
      - name: Install NSIS
        if: runner.os == 'Windows' && matrix.kind == 'cpu'
        run: choco install nsis --yes --no-progress
      - name: Build, check and pack
        run: python -m scripts.executable.build ${{ matrix.kind }}
        env:
          PIP_NO_CACHE_DIR: "1"
      - uses: actions/upload-artifact@v5
        with:
          name: fissure-${{ runner.os }}-${{ matrix.kind }}
          path: dist/*/fissure-*
          if-no-files-found: error
          compression-level: 0
      - name: Keep the picture of the window
        if: ${{ !cancelled() && runner.os == 'Linux' }}
        uses: actions/upload-artifact@v5
        with:
          name: window-${{ matrix.kind }}
          path: dist/*/window.png

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          pattern: fissure-*
          path: downloads
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          mkdir release
          find downloads -type f -exec mv --target-directory=release {} +
          cd release
          sha256sum fissure-* >SHA256SUMS
          # GitHub takes no file of 2 GiB or more. Only the CUDA builds are so large.
          find . -size +2000M -exec split --bytes=2000M --numeric-suffixes=1 --suffix-length=3 {} {}. \; -delete
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --title "Fissure $GITHUB_REF_NAME" \
            --notes "Which file to take, and how to start it: $GITHUB_SERVER_URL/$GH_REPO/blob/$GITHUB_REF_NAME/docs/guide/install.md" \
            ./*
