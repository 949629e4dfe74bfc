//! Misuse that must not compile. `TRYBUILD=overwrite` renews the expected errors.

#[test]
fn misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/compile_fail/*.rs");
}
