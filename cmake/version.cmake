# A script: writes OUTPUT, which defines control::own_version from VERSION and the sources in ROOT.

file(GLOB_RECURSE sources ${ROOT}/src/*.?pp ${ROOT}/include/*.hpp)
foreach(source IN LISTS sources)
  file(SHA1 ${source} digest)
  string(APPEND digests ${digest})
endforeach()
string(SHA1 digest ${digests})
string(SUBSTRING ${digest} 0 8 digest)
file(WRITE ${OUTPUT} "namespace softhca::control {
extern const char* const own_version = \"softhca ${VERSION} (sources ${digest})\";
}
")
