from tvm_acl_fusion.cli import main

if __name__ == "__main__":
    main()
