//! The protocols' own Python clients.

use std::path::Path;

use moorline_e2e::{binary, peers, served::Served};
use moorline_fake_provider::Wire;

use super::parrot;

#[test]
fn the_official_a2a_and_mcp_clients_are_served() {
    let python = peers::pip("protocols", &["a2a-sdk==1.4.1", "mcp==2.4.1"]);
    let scene = parrot();
    let server = Served::start(&scene, &[]);
    let mut clients = scene.command(python);
    clients
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("suites/serve/clients.py"))
        .arg(server.url());
    clients.arg(binary("moorline")).args([
        "serve",
        "--mcp-stdio",
        "--base-url",
        &scene.fake.base_url(Wire::Chat),
    ]);
    let passed = scene.finish(&mut clients).exited(0).stdout;
    assert_eq!(passed, "a2a blocking\na2a streaming\nmcp http legacy\nmcp http auto\nmcp stdio\n");
}
