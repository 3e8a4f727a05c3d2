//! The public interface, on whichever system this is.

use esker_os::{Advice, Core, DirectReader, HUGE_PAGE_BYTES, HugeBuffer, MappedFile, READS_AT_ONCE, Topology};

const MIB: usize = 1 << 20;

/// One test, since the figures are the whole process's.
#[test]
fn memory_is_resident_only_while_it_is_used() {
    let resident = || esker_os::resident().unwrap();
    let is_held = |before: usize| resident().now > before + 32 * MIB;
    let before = resident().now;

    let mut buffer = HugeBuffer::new(64 * MIB + 1).unwrap();
    assert!(buffer.as_ptr().addr().is_multiple_of(HUGE_PAGE_BYTES) && !is_held(before));
    buffer.fill(7);
    assert!(is_held(before));
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights");
    std::fs::write(&path, &*buffer).unwrap();
    drop(buffer);
    assert!(!is_held(before) && resident().peak > before + 32 * MIB);

    let file = MappedFile::open(&path).unwrap();
    let mut piece = vec![0; MIB];
    (0..64).for_each(|at| file.read_at(at * MIB + 1, &mut piece).unwrap());
    assert!(piece[MIB - 1] == 7 && !is_held(before));
    assert!(file.iter().step_by(4096).all(|&byte| byte == 7) && is_held(before));
    file.advise(0..file.len(), Advice::Release);
    assert!(!is_held(before));
    assert!(file.read_at(64 * MIB, &mut piece).unwrap_err().to_string().contains("weights"));

    if cfg!(target_os = "linux") {
        // The last block keeps the heap from shrinking by itself.
        let last = std::thread::spawn(|| Vec::from_iter((0..6000).map(|_| vec![1_u8; 8192])).pop()).join().unwrap();
        esker_os::release_free_heap();
        assert!(last.is_some() && !is_held(before));
    }
}

#[test]
fn threads_read_one_file_at_once_and_round_the_cache() {
    let folder = tempfile::tempdir().unwrap();
    let (path, bytes) = (folder.path().join("modèle 一 b"), Vec::from_iter((0..100_003).map(|at| (at % 251) as u8)));
    std::fs::write(&path, &bytes).unwrap();
    let file = MappedFile::open(&path).unwrap();
    let read_from = |first: usize| {
        let (mut direct, mut out) = (DirectReader::open(&file, 5000), [0; 5000]);
        // Every file system of Windows has direct reads.
        assert!(direct.is_some() || cfg!(target_os = "linux"));
        for offset in (first..95_000).step_by(4093).chain([95_003]) {
            file.read_at(offset, &mut out).unwrap();
            assert_eq!(out, bytes[offset..][..5000]);
            if let Some(direct) = &mut direct {
                out.fill(0);
                direct.read_at(offset, &mut out).unwrap();
                assert_eq!(out, bytes[offset..][..5000]);
            }
        }
        for offset in [95_004, 200_000] {
            let direct = direct.as_mut().map(|direct| direct.read_at(offset, &mut out));
            for outcome in direct.into_iter().chain([file.read_at(offset, &mut out)]) {
                assert_eq!(outcome.unwrap_err().kind(), std::io::ErrorKind::UnexpectedEof);
            }
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|first| _ = scope.spawn(move || read_from(first))));
}

#[test]
fn empty_and_absurd_sizes() {
    assert!(HugeBuffer::new(0).unwrap().is_empty());
    assert!(HugeBuffer::new(usize::MAX).is_err() && HugeBuffer::new(1 << 60).is_err());
    assert!(MappedFile::open(tempfile::NamedTempFile::new().unwrap().path()).unwrap().is_empty());
}

#[test]
fn some_ram_is_available() {
    let ram = esker_os::ram().unwrap();
    assert!(0 < ram.available && ram.available <= ram.total);
}

#[test]
fn a_thread_can_be_pinned_to_every_listed_processor() {
    for processor in Topology::detect().worker_order() {
        esker_os::pin_thread(processor).unwrap();
        if cfg!(target_os = "linux") {
            assert_eq!(Topology::detect().worker_order(), [processor]);
        }
    }
    assert!(esker_os::pin_thread(1 << 30).is_err());
}

#[test]
fn workers_take_whole_cores_before_siblings() {
    let core = |threads: &[usize], efficiency, node| Core { threads: threads.to_vec(), efficiency, node };
    let topology =
        Topology { cores: vec![core(&[0, 1], false, 0), core(&[2, 3], false, 1), core(&[4], true, 1)], busy_limit: 2 };
    assert_eq!((topology.worker_order(), topology.usable_cores()), (vec![0, 2, 4, 1, 3], 2));
    assert_eq!([1, 2, 9].map(|workers| topology.efficiency_cores_and_nodes(workers)), [(0, 1), (0, 2), (1, 2)]);
}

#[test]
fn an_atomic_write_leaves_only_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new/state");
    esker_os::write_atomically(&path, b"first").unwrap();
    esker_os::write_atomically(&path, b"second").unwrap();
    assert_eq!(std::fs::read(&path).unwrap(), b"second");
    assert!(esker_os::write_atomically(path.parent().unwrap(), b"onto a folder").is_err());
    for folder in [folder.path(), path.parent().unwrap()] {
        assert_eq!(folder.read_dir().unwrap().count(), 1);
    }
}

#[test]
fn an_atomic_write_removes_only_the_drafts_that_its_own_dead_writers_left() {
    let folder = tempfile::tempdir().unwrap();
    let files = [("state.1-2-3.tmp", 2), ("state.4-5-6.tmp", 0), ("state.mine.tmp", 2), ("other.1-2-3.tmp", 2)];
    for (name, hours_old) in files {
        let time = std::time::SystemTime::now() - std::time::Duration::from_secs(3600 * hours_old);
        std::fs::File::create(folder.path().join(name)).unwrap().set_modified(time).unwrap();
    }
    esker_os::write_atomically(&folder.path().join("state"), b"new").unwrap();
    assert_eq!(files.map(|(name, _)| folder.path().join(name).exists()), [false, true, true, true]);
}

#[test]
fn many_reads_at_once_give_what_single_ones_do() {
    let (folder, bytes) = (tempfile::tempdir().unwrap(), Vec::from_iter((0..100_003).map(|at| (at % 251) as u8)));
    std::fs::write(folder.path().join("table"), &bytes).unwrap();
    let Some(mut direct) = DirectReader::open(&MappedFile::open(&folder.path().join("table")).unwrap(), 90) else {
        return println!("this file system has no direct reads");
    };
    let offsets = Vec::from_iter((1..READS_AT_ONCE).map(|index| index * 4090).chain([bytes.len() - 90]));
    for _ in 0..2 {
        let mut out = [0; 90 * READS_AT_ONCE];
        let mut calls = 0;
        direct.read_each(&offsets, &mut out, Some(&mut || calls += 1)).unwrap();
        assert_eq!(calls, 1);
        assert!(offsets.iter().flat_map(|&offset| &bytes[offset..][..90]).eq(&out));
        let beyond = direct.read_each(&[0, bytes.len() - 89], &mut out[..180], None);
        assert_eq!(beyond.unwrap_err().kind(), std::io::ErrorKind::UnexpectedEof);
        direct.add_queue();
    }
}
