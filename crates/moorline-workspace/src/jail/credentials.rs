//! Lists the credentials that a strict sandbox hides.

use std::path::PathBuf;

use crate::WorkspaceOptions;

/// The variable that moves a folder, that folder's usual place in the home, and the credentials in it.
const CREDENTIALS: &[(Option<&str>, &str, &[&str])] = &[
    (None, "", &[".ssh", ".gnupg", ".password-store", ".netrc", ".git-credentials"]),
    (None, "", &[".aws", ".azure", ".kube", ".oci", ".vault-token", ".pgpass", ".my.cnf"]),
    (None, "", &[".npmrc", ".pypirc", ".gem/credentials", ".terraform.d/credentials.tfrc.json"]),
    (Some("XDG_CONFIG_HOME"), ".config", &["git/credentials", "gh", "glab-cli", "gcloud"]),
    (Some("XDG_CONFIG_HOME"), ".config", &["github-copilot", "containers/auth.json"]),
    (Some("XDG_DATA_HOME"), ".local/share", &["keyrings", "opencode/auth.json"]),
    (Some("XDG_CACHE_HOME"), ".cache", &["huggingface/token", "huggingface/stored_tokens"]),
    (Some("CARGO_HOME"), ".cargo", &["credentials", "credentials.toml"]),
    (Some("DOCKER_CONFIG"), ".docker", &["config.json"]),
    (Some("CLAUDE_CONFIG_DIR"), ".claude", &[".credentials.json", ".claude.json"]),
    (None, "", &[".claude.json", ".qwen/oauth_creds.json"]),
    (Some("CODEX_HOME"), ".codex", &["auth.json"]),
    (None, ".gemini", &["oauth_creds.json", "mcp-oauth-tokens.json", ".env"]),
];

/// Where credentials usually are, whether or not they are there now.
pub(crate) fn credentials(options: &WorkspaceOptions) -> Vec<PathBuf> {
    let folder = |name: &str| {
        options.environment.get(name).map(PathBuf::from).filter(|path| path.is_absolute())
    };
    let homes: Vec<_> = folder("HOME").into_iter().chain(options.user_home.clone()).collect();
    let mut paths = Vec::new();
    for &(variable, usual, names) in CREDENTIALS {
        for base in homes.iter().map(|home| home.join(usual)).chain(variable.and_then(folder)) {
            paths.extend(names.iter().map(|name| base.join(name)));
        }
    }
    paths.sort();
    paths.dedup();
    paths
}
