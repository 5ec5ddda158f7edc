//! Finds the places outside a workspace that ordinary work writes to: git's folder and the package caches.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::{environment::Variables, error::Optional};

/// The repository's git folder, which lies elsewhere for a subfolder, a worktree or a submodule.
///
/// The shell can write a `.git` file, so one is believed only if its target points back.
pub(super) fn git_folder(root: &Path) -> Option<PathBuf> {
    let (work_tree, dot_git, kind) = root.ancestors().find_map(|folder| {
        let dot_git = folder.join(".git");
        let kind = dot_git.symlink_metadata().ok()?.file_type();
        Some((folder, dot_git, kind))
    })?;
    if !kind.is_file() {
        return kind.is_dir().then_some(dot_git);
    }
    let read = |file: &Path| {
        let text = moorline_config::read_text(file).map_err(std::io::Error::other);
        text.or_log("find git's folder", file)?
    };
    let own = work_tree
        .join(read(&dot_git)?.strip_prefix("gitdir:")?.trim())
        .canonicalize()
        .or_log("find git's folder", &dot_git)?;
    let leads_to =
        |path: &str, target: &Path| own.join(path.trim()).canonicalize().is_ok_and(|p| p == target);
    if read(&own.join("gitdir")).is_some_and(|back| leads_to(&back, &dot_git)) {
        let common = own.parent().filter(|parent| parent.ends_with("worktrees"))?.parent()?;
        return common.join("objects").is_dir().then(|| common.to_owned());
    }
    let config = read(&own.join("config"))?;
    let back = config.lines().find_map(|line| line.trim().strip_prefix("worktree = "))?;
    leads_to(back, work_tree).then(|| own.clone())
}

/// The program, the variable that moves its folder, that folder's usual place in the home, and the
/// parts of it that are cache. Folders that hold programs on the `PATH` or settings are left out.
const CACHES: &[(&str, &str, &str, &[&str])] = &[
    (
        "cargo",
        "CARGO_HOME",
        ".cargo",
        &["registry/", "git/", ".package-cache", ".package-cache-mutate", ".global-cache"],
    ),
    ("npm", "npm_config_cache", ".npm", WHOLE),
    ("npm", "npm_config_devdir", ".cache/node-gyp", WHOLE),
    ("pnpm", "PNPM_HOME", ".local/share/pnpm", &["store/"]),
    ("pnpm", "npm_config_cache_dir", ".cache/pnpm", WHOLE),
    ("yarn", "YARN_CACHE_FOLDER", ".cache/yarn", WHOLE),
    ("yarn", "YARN_GLOBAL_FOLDER", ".yarn/berry", WHOLE),
    ("corepack", "COREPACK_HOME", ".cache/node/corepack", WHOLE),
    ("bun", "BUN_INSTALL_CACHE_DIR", ".bun/install/cache", WHOLE),
    ("deno", "DENO_DIR", ".cache/deno", WHOLE),
    ("pip", "PIP_CACHE_DIR", ".cache/pip", WHOLE),
    ("uv", "UV_CACHE_DIR", ".cache/uv", WHOLE),
    ("poetry", "POETRY_CACHE_DIR", ".cache/pypoetry", WHOLE),
    ("go", "GOCACHE", ".cache/go-build", WHOLE),
    ("go", "GOMODCACHE", "go/pkg/mod", WHOLE),
    ("go", "GOPATH", "go", &["pkg/"]),
    ("mvn", "MAVEN_USER_HOME", ".m2", &["repository/", "wrapper/"]),
    (
        "gradle",
        "GRADLE_USER_HOME",
        ".gradle",
        &["caches/", "daemon/", "native/", "wrapper/", ".tmp/"],
    ),
    ("dotnet", "NUGET_PACKAGES", ".nuget/packages", WHOLE),
    ("composer", "COMPOSER_CACHE_DIR", ".cache/composer", WHOLE),
    ("ccache", "CCACHE_DIR", ".cache/ccache", WHOLE),
    ("sccache", "SCCACHE_DIR", ".cache/sccache", WHOLE),
    ("zig", "ZIG_GLOBAL_CACHE_DIR", ".cache/zig", WHOLE),
];

const WHOLE: &[&str] = &["/"];

/// The variables that move those caches. A process without them would use others, which it may not write.
pub(super) fn cache_variables(env: Variables) -> Vec<(String, String)> {
    let names = || CACHES.iter().map(|cache| cache.1).chain(["CARGO_TARGET_DIR"]);
    env.into_iter().filter(|(name, _)| names().any(|it| it.eq_ignore_ascii_case(name))).collect()
}

/// The package caches that the shell may write. A sandbox can grant only what exists, so an installed program's missing
/// one is created.
pub(super) fn package_caches(env: &Variables) -> Vec<PathBuf> {
    let folder = |name: &str| {
        let value = env.get(name).or_else(|| env.get(&name.to_uppercase()));
        value.map(PathBuf::from).filter(|path| path.is_absolute())
    };
    let installed = |program| {
        let mut path = env.get("PATH").into_iter().flat_map(std::env::split_paths);
        path.any(|folder| folder.join(program).is_file())
    };
    let mut caches = Vec::new();
    let mut add = |program, path: PathBuf, is_folder: bool| {
        if is_folder && !path.exists() && installed(program) {
            fs::create_dir_all(&path).or_log("create a package cache", &path);
        }
        caches.push(path);
    };
    for &(program, variable, usual, parts) in CACHES {
        let moved = || Some(folder("XDG_CACHE_HOME")?.join(usual.strip_prefix(".cache/")?));
        let Some(base) =
            folder(variable).or_else(moved).or_else(|| Some(folder("HOME")?.join(usual)))
        else {
            continue;
        };
        for part in parts {
            add(program, base.join(part.trim_end_matches('/')), part.ends_with('/'));
        }
    }
    if let Some(target) = folder("CARGO_TARGET_DIR") {
        add("cargo", target, true);
    }
    caches
}
