//! The smallest files that pass for real ones.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::protocol::Media;

/// A PNG of one pixel, called `dot.png`.
pub fn image() -> Media {
    const DOT: &str = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==";
    Media::file(
        "dot.png",
        BASE64_STANDARD.decode(DOT).expect("a valid constant"),
    )
}

/// A PDF of this many empty pages, called `blank.pdf`.
pub fn pdf(pages: usize) -> Media {
    let kids = String::from_iter((0..pages).map(|page| format!("{} 0 R ", page + 3)));
    let mut objects = vec![
        "<< /Type /Catalog /Pages 2 0 R >>".to_owned(),
        format!("<< /Type /Pages /Count {pages} /Kids [{kids}] >>"),
    ];
    objects.resize(
        pages + 2,
        "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 72 72] >>".into(),
    );
    let (mut file, mut table) = (
        String::from("%PDF-1.4\n"),
        String::from("0000000000 65535 f \n"),
    );
    for (number, object) in (1..).zip(objects) {
        table += &format!("{:010} 00000 n \n", file.len());
        file += &format!("{number} 0 obj\n{object}\nendobj\n");
    }
    let (size, start) = (pages + 3, file.len());
    file += &format!(
        "xref\n0 {size}\n{table}trailer\n<< /Size {size} /Root 1 0 R >>\nstartxref\n{start}\n%%EOF\n"
    );
    Media::file("blank.pdf", file.into_bytes())
}
