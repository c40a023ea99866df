//! The languages that Whisper knows.

pub const ENGLISH: usize = 0;

/// Each one's code and name, in the order of their tokens. Only the latest models have the last.
const LANGUAGES: &str = "\
    en english, zh chinese, de german, es spanish, ru russian, ko korean, fr french, \
    ja japanese, pt portuguese, tr turkish, pl polish, ca catalan, nl dutch, ar arabic, \
    sv swedish, it italian, id indonesian, hi hindi, fi finnish, vi vietnamese, he hebrew, \
    uk ukrainian, el greek, ms malay, cs czech, ro romanian, da danish, hu hungarian, ta tamil, \
    no norwegian, th thai, ur urdu, hr croatian, bg bulgarian, lt lithuanian, la latin, \
    mi maori, ml malayalam, cy welsh, sk slovak, te telugu, fa persian, lv latvian, bn bengali, \
    sr serbian, az azerbaijani, sl slovenian, kn kannada, et estonian, mk macedonian, br breton, \
    eu basque, is icelandic, hy armenian, ne nepali, mn mongolian, bs bosnian, kk kazakh, \
    sq albanian, sw swahili, gl galician, mr marathi, pa punjabi, si sinhala, km khmer, \
    sn shona, yo yoruba, so somali, af afrikaans, oc occitan, ka georgian, be belarusian, \
    tg tajik, sd sindhi, gu gujarati, am amharic, yi yiddish, lo lao, uz uzbek, fo faroese, \
    ht haitian creole, ps pashto, tk turkmen, nn nynorsk, mt maltese, sa sanskrit, \
    lb luxembourgish, my myanmar, bo tibetan, tl tagalog, mg malagasy, as assamese, tt tatar, \
    haw hawaiian, ln lingala, ha hausa, ba bashkir, jw javanese, su sundanese, yue cantonese";

/// By its name or its code, in any case, and with any region such as that of `en-US`.
pub fn find(given: &str) -> Option<usize> {
    let language = given.trim().split(['-', '_']).next()?;
    all().position(|(code, name)| {
        [code, name].iter().any(|known| known.eq_ignore_ascii_case(language))
    })
}

pub fn name(index: usize) -> &'static str {
    all().nth(index).map_or("", |(_, name)| name)
}

fn all() -> impl Iterator<Item = (&'static str, &'static str)> {
    LANGUAGES.split(", ").filter_map(|language| language.split_once(' '))
}
