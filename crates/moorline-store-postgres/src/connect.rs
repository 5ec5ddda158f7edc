//! Turns a URL into connection settings. An option that psql takes works here, or is refused by name.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use moorline_store::StoreError;
use tokio_postgres::Config;
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::{
    database::with_causes,
    options::{Options, Variables, refusal},
    passfile, tls,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_PORT: &str = "5432";
/// Where the distributions put the server's socket, and where a build from source does.
const SOCKET_FOLDERS: [&str; 2] = ["/var/run/postgresql", "/tmp"];

#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) config: Config,
    pub(crate) tls: MakeRustlsConnect,
}

impl Endpoint {
    pub(crate) fn parse(url: &str, variables: &Variables) -> Result<Self, StoreError> {
        let mut options = Options::parse(url, variables)?;
        let home = variables.get("HOME").map(Path::new);
        let hosts = hosts(&options);
        if hosts.iter().all(|host| host.starts_with('/')) {
            // A socket is never encrypted, whatever the mode.
            options.set("sslmode", "disable");
        }
        options.set("host", hosts.join(","));
        let tls = tls::configure(&mut options, home)?;

        let file = options.take("passfile").map(PathBuf::from);
        if options.get("password").is_none()
            && let Some(file) = file.or_else(|| Some(home?.join(".pgpass")))
            && let Some(password) = password_from_file(&file, &hosts, &options, variables)
        {
            options.set("password", password);
        }
        Ok(Self { config: config(options)?, tls: MakeRustlsConnect::new(tls) })
    }
}

fn hosts(options: &Options) -> Vec<String> {
    let [packaged, from_source] = SOCKET_FOLDERS;
    let local = || if Path::new(packaged).is_dir() { packaged } else { from_source };
    let listed = options.get("host").or(options.get("hostaddr")).unwrap_or_default();
    listed.split(',').map(|host| if host.is_empty() { local() } else { host }.to_owned()).collect()
}

fn password_from_file(
    file: &Path,
    hosts: &[String],
    options: &Options,
    variables: &Variables,
) -> Option<String> {
    let user = options.get("user").or(variables.get("USER")).unwrap_or_default();
    let database = options.get("dbname").unwrap_or(user);
    let ports = options.get("port").unwrap_or_default().split(',').cycle();
    let targets = hosts.iter().zip(ports).map(|(host, port)| {
        let host = if SOCKET_FOLDERS.contains(&host.as_str()) { "localhost" } else { host };
        [host, if port.is_empty() { DEFAULT_PORT } else { port }, database, user]
    });
    passfile::password(file, &targets.collect::<Vec<_>>())
}

fn config(mut options: Options) -> Result<Config, StoreError> {
    if let Some(name) = options.take("fallback_application_name")
        && options.get("application_name").is_none()
    {
        options.set("application_name", name);
    }
    // tokio-postgres would read these milliseconds as seconds.
    let user_timeout = options.take("tcp_user_timeout").map(|millis| millis.parse::<u64>());
    let user_timeout = user_timeout
        .transpose()
        .map_err(|error| refusal("tcp_user_timeout", format!("is not a number: {error}")))?;

    let mut pairs = String::new();
    for (name, value) in options.into_remaining() {
        if let Some((name, value)) = translate(&name, &value)? {
            let value = value.replace('\\', r"\\").replace('\'', r"\'");
            pairs.push_str(&format!("{name}='{value}' "));
        }
    }
    // Its errors name the option, and never show the value.
    let mut config: Config = pairs.parse().map_err(|error| {
        StoreError::Unavailable(format!(
            "the PostgreSQL URL cannot be used: {}",
            with_causes(&error)
        ))
    })?;
    if let Some(millis) = user_timeout.filter(|millis| *millis > 0) {
        config.tcp_user_timeout(Duration::from_millis(millis));
    }
    if config.get_connect_timeout().is_none() {
        config.connect_timeout(CONNECT_TIMEOUT);
    }
    Ok(config)
}

/// The option in the terms of tokio-postgres, or `None` if it asks for nothing that we do not do anyway.
fn translate<'a>(name: &'a str, value: &'a str) -> Result<Option<(&'a str, &'a str)>, StoreError> {
    Ok(match (name, value) {
        ("keepalives_count", _) => Some(("keepalives_retries", value)),
        ("target_session_attrs", "primary") => Some((name, "read-write")),
        ("target_session_attrs", "read-only" | "standby" | "prefer-standby") => {
            return Err(refusal(name, "must allow writing: use any, primary or read-write"));
        }
        (
            "application_name"
            | "channel_binding"
            | "connect_timeout"
            | "dbname"
            | "host"
            | "hostaddr"
            | "keepalives"
            | "keepalives_idle"
            | "keepalives_interval"
            | "keepalives_retries"
            | "load_balance_hosts"
            | "options"
            | "password"
            | "port"
            | "sslmode"
            | "sslnegotiation"
            | "target_session_attrs"
            | "user",
            _,
        ) => Some((name, value)),
        ("client_encoding" | "gsslib" | "krbsrvname" | "sslcompression", _)
        | ("gssencmode", "disable" | "prefer")
        | ("gssdelegation" | "requiressl", "0") => None,
        _ => return Err(refusal(name, "is not supported")),
    })
}

#[cfg(test)]
mod tests {
    use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};

    use super::*;

    /// `variables` holds `NAME=VALUE` words.
    fn parse(url: &str, variables: &str) -> Result<Config, StoreError> {
        let lookup = |name: &str| {
            let mut words = variables.split(' ');
            words.find_map(|word| Some(word.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        Endpoint::parse(url, &Variables::read(lookup)).map(|endpoint| endpoint.config)
    }

    #[test]
    fn every_way_to_say_the_same_gives_the_same() {
        let forms = [
            ("postgres://u:p%27%40@a:1,[::1]:2/d%20b?sslmode=require", ""),
            (
                "postgresql://x@other/x?host=a,::1&port=1,2&user=u&password=p'@&dbname=d b&ssl=true",
                "",
            ),
            (r"host = a,::1 port=1,2 user=u password='p\'@' dbname=d\ b sslmode=require", ""),
            (
                "postgres:///d%20b",
                "PGHOST=a,::1 PGPORT=1,2 PGUSER=u PGPASSWORD=p'@ PGSSLMODE=require",
            ),
            (
                "postgres://u@a:1,[::1]:2/d b?ssl=true",
                "PGPASSWORD=p'@ PGUSER=x PGPORT=9 PGSERVICE=s",
            ),
        ];
        for (url, variables) in forms {
            let config = parse(url, variables).unwrap();
            let hosts = ["a", "::1"].map(|host| Host::Tcp(host.into()));
            assert_eq!(
                (config.get_hosts(), config.get_ports()),
                (&hosts[..], &[1, 2][..]),
                "{url}"
            );
            assert_eq!(
                (config.get_user(), config.get_password(), config.get_dbname()),
                (Some("u"), Some(&b"p'@"[..]), Some("d b"))
            );
            assert_eq!(config.get_ssl_mode(), SslMode::Require);
        }
    }

    #[test]
    fn libpq_s_names_and_units_are_translated() {
        let url = "postgres://a?sslmode=allow&keepalives_count=3&tcp_user_timeout=1500&gssencmode=disable\
                   &target_session_attrs=primary&fallback_application_name=f&client_encoding=UTF8";
        let config = parse(url, "").unwrap();
        assert_eq!(config.get_ssl_mode(), SslMode::Prefer);
        assert_eq!(config.get_keepalives_retries(), Some(3));
        assert_eq!(config.get_tcp_user_timeout(), Some(&Duration::from_millis(1500)));
        assert_eq!(config.get_target_session_attrs(), TargetSessionAttrs::ReadWrite);
        assert_eq!(config.get_application_name(), Some("f"));

        let socket = parse("postgres://%2Fsockets/d?sslmode=require", "").unwrap();
        assert_eq!(socket.get_hosts(), [Host::Unix("/sockets".into())]);
        assert_eq!(socket.get_ssl_mode(), SslMode::Disable);
    }

    #[test]
    fn what_cannot_work_is_refused_by_its_name_and_without_the_password() {
        let options = [
            "service=s",
            "sslcrl=list",
            "sslpassword=hush",
            "gssencmode=require",
            "require_auth=md5",
            "target_session_attrs=standby",
            "sslmode=sure",
            "sslrootcert=/nonexistent/root.crt",
            "ssl_max_protocol_version=TLSv1",
            "port=hush",
            "misspelt=1",
        ];
        for option in options {
            let error =
                parse(&format!("postgres://u:hush@a/d?{option}"), "").unwrap_err().to_string();
            let name = option.split('=').next().unwrap();
            assert!(error.contains(&format!("`{name}`")) && !error.contains("hush"), "{error}");
        }
        let error = parse("postgres://a", "PGSSLCRL=list").unwrap_err().to_string();
        assert!(error.contains("PGSSLCRL"), "{error}");
    }
}
