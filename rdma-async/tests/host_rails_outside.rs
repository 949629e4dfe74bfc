//! Builds the source of `rails` in another crate, where it finds only the library's public names.

use rdma_async::*;

#[allow(dead_code, unused_imports)]
#[path = "../src/rails/mod.rs"]
mod rails;

#[test]
fn rails_need_nothing_private() {
    sim::select().unwrap();
    test_support::connections::run(async {
        let rails = rails::Rails::open().unwrap();
        let listener = rails.listen("0.0.0.0:0").await.unwrap();
        let (client, server) =
            futures::try_join!(rails.connect(listener.local_addr()), listener.accept()).unwrap();
        client.send("outside").await.unwrap();
        assert_eq!(server.recv().await.unwrap(), b"outside");
    });
}
