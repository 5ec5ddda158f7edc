//! What belongs to the user rather than to a task: trust and sign-ins.

use std::path::Path;

use moorline::Error;
use moorline_protocol::{SignedIn, TrustGrant};

use super::{Context, VerbResult};
use crate::{
    args::LoginProvider,
    exit::{Exit, Failure},
    output::{self, STRONG, safe, styled},
};

pub(super) fn trust(context: &Context, folder: &Path, revoke: bool) -> VerbResult {
    let grants = context.moorline.trust();
    let covered =
        if revoke { grants.revoke(folder).map(|_| Vec::new()) } else { grants.grant(folder) };
    let covered: Vec<_> = covered
        .map_err(Error::from)?
        .iter()
        .map(|path| path.to_string_lossy().into_owned())
        .collect();
    let folder = folder.canonicalize().unwrap_or(folder.to_owned());
    let notices = if revoke { Vec::new() } else { untrusted_above(context, &folder) };
    if context.json {
        let mut grant = TrustGrant::new(folder.to_string_lossy(), !revoke, covered);
        grant.notices = notices;
        output::json(&grant);
    } else if revoke {
        output::line(format_args!("no longer trusted: {}", folder.display()));
    } else {
        output::line(format_args!(
            "trusted, until its configuration changes: {}",
            folder.display()
        ));
        for path in &covered {
            output::line(format_args!("  {}", safe(path)));
        }
        notices.iter().for_each(|notice| output::notice(notice));
    }
    Ok(Exit::Done)
}

/// The configuration of the folders above applies here too, and nobody should trust it without having seen it.
fn untrusted_above(context: &Context, folder: &Path) -> Vec<String> {
    let (grants, home) = (context.moorline.trust(), context.moorline.environment().get("HOME"));
    let folders = moorline_workspace::project_folders(folder, home.as_deref().map(Path::new));
    let untrusted = folders.into_iter().filter(|above| grants.withholds(above));
    let advice = "has configuration that applies here and is not trusted; look it over, then run `moorline trust` there";
    untrusted.map(|above| format!("{} {advice}", above.display())).collect()
}

pub(super) async fn login(context: &Context, LoginProvider::Codex: LoginProvider) -> VerbResult {
    let auth = context.moorline.codex_auth()?;
    let login = auth.begin_login().await.map_err(Failure::refused)?;
    // On stderr with --json too: the person must see it before the object can be printed.
    let (url, code) = (login.verification_url(), styled(STRONG, safe(login.user_code())));
    output::note(format_args!("Open {url} and enter the code {code}"));
    login.finish().await.map_err(Failure::refused)?;
    if context.json {
        output::json(&SignedIn::new("codex"));
    } else {
        output::line("signed in; use `--provider codex`");
    }
    Ok(Exit::Done)
}
