# usage: cmake -DROOT=TREE -DLIST=FILE -DOUTPUT=FILE.c -P build_id.cmake
# Defines mori_build_id from the contents of the files that LIST names, relative to ROOT.
file(STRINGS ${LIST} sources)
set(digests "")
foreach(source ${sources})
  file(SHA256 ${ROOT}/${source} digest)
  string(APPEND digests ${digest})
endforeach()
string(SHA256 id "${digests}")
string(SUBSTRING ${id} 0 16 id)
file(WRITE ${OUTPUT}
     "#include \"bench/build_id.h\"\n\nconst char mori_build_id[MORI_BUILD_ID_SIZE] = \"${id}\";\n")
