//! The ways in which `psql` can be told to sign in work for the store too.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use moorline_e2e::{cluster::Postgres, scene::Scene};
use moorline_fake_provider::Script;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

/// Lets the role `guest` in by this method alone, from the next start on.
fn admit_guest(postgres: &Postgres, kind: &str, method: &str) {
    postgres.sql(r"CREATE ROLE guest LOGIN SUPERUSER PASSWORD 'pass:word'");
    let rules = format!("{kind} all guest all {method}\nhost all moorline all trust\n");
    fs::write(postgres.sql("SHOW hba_file"), rules).unwrap();
}

fn guest_url(postgres: &Postgres) -> String {
    postgres.url().replace("moorline@", "guest@")
}

fn write_private(scene: &Scene, name: &str, content: &str) {
    scene.write(name, content);
    fs::set_permissions(scene.workspace().join(name), fs::Permissions::from_mode(0o600)).unwrap();
}

/// Whether Moorline gets in with this URL, having checked that `psql` fares the same.
#[track_caller]
fn connects(scene: &Scene, url: &str) -> bool {
    let ours = scene.moorline(&["list"]).env("MOORLINE_STORE", url).output().unwrap();
    let psql = scene.command("psql").args(["-X", "-w", "-c", "SELECT 1", url]).output().unwrap();
    assert_eq!(ours.status.success(), psql.status.success(), "{url}: {ours:?} {psql:?}");
    ours.status.success()
}

#[test]
fn a_password_comes_from_the_variable_or_a_private_file() {
    let (mut postgres, mut scene) = (Postgres::start(), Scene::new(Script::new()));
    admit_guest(&postgres, "host", "scram-sha-256");
    postgres.crash();
    postgres.resume();
    let url = guest_url(&postgres);
    assert!(!connects(&scene, &url));

    let lines = "# ours\n*:*:*:other:wrong\n*:*:postgres:guest:pass\\:word\n*:*:*:*:wrong\n";
    scene.write("passwords", lines);
    assert!(!connects(&scene, &format!("{url}?passfile=passwords")), "others can read it");
    write_private(&scene, "passwords", lines);
    assert!(connects(&scene, &format!("{url}?passfile=passwords&sslmode=allow")));
    write_private(&scene, "../home/.pgpass", lines);
    assert!(connects(&scene, &url));

    fs::remove_file(scene.path("home/.pgpass")).unwrap();
    scene.set_env("PGPASSWORD", "pass:word");
    assert!(connects(&scene, &url));
}

#[test]
fn a_client_certificate_signs_in_and_only_verify_full_checks_the_server_s_name() {
    let (mut postgres, scene) = (Postgres::start(), Scene::new(Script::new()));
    let named = |name: &str| {
        let mut parameters = CertificateParams::new([name.to_owned()]).unwrap();
        parameters.distinguished_name.push(DnType::CommonName, name);
        parameters
    };
    let mut authority = named("authority");
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let [server, client] = ["another.test", "guest"].map(|name| {
        let key = KeyPair::generate().unwrap();
        (named(name).signed_by(&key, &authority).unwrap().pem(), key.serialize_pem())
    });
    admit_guest(&postgres, "hostssl", "cert");
    fs::write(Path::new(&postgres.sql("SHOW data_directory")).join("ca.crt"), authority.pem())
        .unwrap();
    postgres.sql("ALTER SYSTEM SET ssl_ca_file = 'ca.crt'");
    postgres.enable_tls(&server.0, &server.1);
    scene.write("ca.crt", authority.pem());
    scene.write("guest.crt", &client.0);
    write_private(&scene, "guest.key", &client.1);

    let with = |options: &str| connects(&scene, &format!("{}?{options}", guest_url(&postgres)));
    let identity = "sslcert=guest.crt&sslkey=guest.key&sslrootcert=ca.crt";
    assert!(!with("sslmode=require"));
    assert!(with(&format!("{identity}&sslmode=verify-ca")));
    assert!(!with(&format!("{identity}&sslmode=verify-full")));

    write_private(&scene, "../home/.postgresql/postgresql.key", &client.1);
    scene.write("../home/.postgresql/postgresql.crt", &client.0);
    scene.write("../home/.postgresql/root.crt", authority.pem());
    assert!(with("sslmode=verify-ca"));
    let stranger = rcgen::generate_simple_self_signed(["another.test".into()]).unwrap();
    scene.write("../home/.postgresql/root.crt", stranger.cert.pem());
    assert!(!with("sslmode=require"));
}
