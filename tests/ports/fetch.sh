#!/usr/bin/env bash
# Fills a folder with what the C tests need on other systems: cmocka's source, from Debian, and the
# installed headers that need no library.
set -euo pipefail
mkdir -p "$1"/{apt/lists/partial,apt/sources,cmocka,include}
cd "$1"
ln -sfn -t include /usr/include/{dlpack,Random123,linux,asm-generic,x86_64-linux-gnu/asm}

# The machine's own archives, as sources, and with lists of their own so that nothing else changes.
for archive in $(apt-get indextargets --format '$(REPO_URI),$(RELEASE)' "Label: Debian" "Component: main" | sort -u); do
    echo "deb-src ${archive/,/ } main"
done >apt/sources.list
apt=(apt-get -qq -o Dir::State::Lists="$PWD/apt/lists" -o Dir::Cache="$PWD/apt" -o APT::Sandbox::User="$(id -un)"
    -o Dir::Etc::SourceList="$PWD/apt/sources.list" -o Dir::Etc::SourceParts="$PWD/apt/sources")
"${apt[@]}" update
(cd apt && "${apt[@]}" source --download-only cmocka)
tar -xf apt/cmocka_*.orig.tar.xz -C cmocka --strip-components 1
rm -r apt
