#!/usr/bin/env bash
# Cargo runs this around the compiler for the workspace's own crates. RUSTFLAGS would rebuild every dependency too.
# It is bash, since dash drops the variables with a hyphen in their name that cargo sets.
exec "$@" --cfg moorline_portable
