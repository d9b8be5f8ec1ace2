use std::fs;
use std::io::{self, Write};

use zellige_data::DType::{Bool, F16, F32, F64, I32, I64};
use zellige_files::{
    Cause, Metadata, check_output, read, read_one, read_safetensors, write, write_atomically, write_safetensors,
};
use zellige_graph::Tensor;

#[test]
fn every_type_and_shape_comes_back() {
    let folder = tempfile::tempdir().unwrap();
    for dtype in [Bool, I32, I64, F16, F32, F64] {
        for shape in [&[][..], &[3], &[2, 0], &[2, 3, 5]] {
            let tensor = Tensor::uniform(shape, -9.0, 9.0, 1).cast(dtype);
            for name in ["t.npy", "t.NPZ", "t.safetensors"] {
                write(folder.path().join(name), &[("t", &tensor)]).unwrap();
                assert_eq!(read_one(folder.path().join(name)).unwrap(), tensor, "{name}");
            }
        }
    }
}

#[test]
fn names_and_metadata_come_back() {
    let folder = tempfile::tempdir().unwrap();
    let arrays = [
        ("/conv.0/Add".to_owned(), Tensor::from([1i64])),
        ("größe".to_owned(), Tensor::from([2f32])),
    ];
    let borrowed: Vec<_> = arrays.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
    write(folder.path().join("a.npz"), &borrowed).unwrap();
    assert_eq!(read(folder.path().join("a.npz")).unwrap(), arrays);

    let metadata = Metadata::from([("step".into(), "12".into())]);
    write_safetensors(folder.path().join("a.ckpt"), &borrowed, &metadata).unwrap();
    assert_eq!(
        read_safetensors(folder.path().join("a.ckpt")).unwrap(),
        (arrays.to_vec(), metadata)
    );
    assert_eq!(read(folder.path().join("a.ckpt")).unwrap(), arrays);
}

#[test]
fn a_refused_write_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let one = Tensor::scalar(1f32);
    let cause = |name, arrays: &[_]| write(folder.path().join(name), arrays).unwrap_err().cause;
    assert!(matches!(cause("a.csv", &[("a", &one)]), Cause::UnknownExtension));
    assert!(matches!(
        cause("a.npy", &[("a", &one), ("b", &one)]),
        Cause::NotOneArray(_)
    ));
    assert!(matches!(
        cause("a.npz", &[("a", &one), ("a", &one)]),
        Cause::NameInUse(_)
    ));
    assert!(matches!(
        cause("a.safetensors", &[("__metadata__", &one)]),
        Cause::NameInUse(_)
    ));
    assert!(matches!(cause("missing/a.npz", &[]), Cause::Io(_)));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn a_write_is_whole_or_not_at_all_and_has_the_usual_permissions() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("report.html");
    fs::write(&path, "old").unwrap();
    let usual = fs::metadata(&path).unwrap().permissions();

    let failing = write_atomically(&path, |sink| {
        sink.write_all(&[0; 1 << 16]).and(Err(io::Error::other("no room")))
    });
    assert!(failing.unwrap_err().to_string().ends_with("report.html: no room"));
    assert_eq!(fs::read(&path).unwrap(), b"old");

    write_atomically(&path, |sink| sink.write_all(b"new")).unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"new");
    assert_eq!(fs::metadata(&path).unwrap().permissions(), usual);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[cfg(unix)]
#[test]
fn an_input_is_recognised_under_any_name() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name| folder.path().join(name);
    fs::write(at("in.npz"), "same").unwrap();
    fs::write(at("copy.npz"), "same").unwrap();
    fs::hard_link(at("in.npz"), at("hard.npz")).unwrap();
    std::os::unix::fs::symlink(at("in.npz"), at("soft.npz")).unwrap();
    for name in ["in.npz", "./in.npz", "hard.npz", "soft.npz"] {
        let error = check_output(at(name), &[&at("in.npz")]).unwrap_err();
        assert!(matches!(error.cause, Cause::OverwritesInput(_)), "{error}");
    }
    for name in ["copy.npz", "new.npy"] {
        check_output(at(name), &[&at("in.npz")]).unwrap();
    }
    assert!(matches!(
        check_output(at("out.txt"), &[]).unwrap_err().cause,
        Cause::UnknownExtension
    ));
}
